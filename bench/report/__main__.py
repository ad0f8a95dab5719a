import sys

from .. import mkl

mkl.unhinder()

from .command import main  # noqa: E402  (it imports torch, which must come second)

sys.exit(main())
