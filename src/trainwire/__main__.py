import sys

from trainwire._cli.main import main

sys.exit(main())
