import sys

from dkcode.cli.main import main

sys.exit(main())
