"""`infer`: sampling a posterior that may have funnels, ridges or several modes.

Start at `driver`, which calls four stages in turn:

1. `exploration` asks where the mass is. It chooses coordinates (`preparation`), looks for modes
   (`search`), and moves particles from the prior to the posterior (`tempering`).
2. `fitting` fits a flow to what was found, from the families in `proposals`.
3. `adaptation` moves points with the Markov kernel (`kernel`) and refits the flow to them.
4. `sampling` freezes the kernel and runs the chains.

Then `diagnosis` compares the draws with all that the stages saw. `config` has every threshold.

The stages make many guesses: that a point is a mode, that it has this much mass, that two labels
can be exchanged. They keep to five rules, so that a wrong guess costs time and not the answer.

- Guesses only propose. Each use of one passes a Metropolis test, or is checked at the draws.
- Nothing that was seen is forgotten. The diagnosis hears of high points that a stage set aside.
- Unknown is not zero. An evaluation that was cut short is tried again, and counted.
- Units do not matter. Lengths are measured in widths of the posterior, and heights in nats.
- A mechanism stays only if it pays. Each has a switch, which `benchmarks/ablation.py` turns off.

Throughout, the *height* of a point is its log density, a *jump* is an independence proposal from
the flow, and a *tree* is one trajectory of NUTS.
"""
