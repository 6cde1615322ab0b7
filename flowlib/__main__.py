"""`python -m flowlib` is the `flowlib` command."""

from flowlib.app.cli import main

raise SystemExit(main())
