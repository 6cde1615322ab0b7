"""`python -m flowlib` is the `flowlib` command."""

from flowlib.cli import main

raise SystemExit(main())
