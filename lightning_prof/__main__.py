import os
import sys

if sys.path[0] == os.getcwd():  # `-m` has put it there, and the user's project may have an html.py
    del sys.path[0]

from lightning_prof.cli.main import main

raise SystemExit(main())
