"""It is run as a module."""

# flags: -m

import sys

from common import say

say(__spec__.name, sys.argv[1:])
