"""`python -m tests.pretend_gpu COMMAND...` runs a command on the pretend GPU."""

import os
import sys

from tests.pretend_gpu import environment

if len(sys.argv) < 2:
    sys.exit(__doc__)
os.execvpe(sys.argv[1], sys.argv[1:], os.environ | environment())
