import sys

from pbsreset.cli.main import main

sys.exit(main())
