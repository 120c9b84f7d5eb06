import sys

from tff_jax._cli import main

sys.exit(main())
