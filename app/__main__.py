"""`python -m sftpost`."""

import sys

from .cli import main

sys.exit(main())
