"""`python -m ringshard` is the `ringshard` command."""

from ._command import main

raise SystemExit(main())
