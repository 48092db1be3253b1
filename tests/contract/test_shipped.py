"""The contract suite that ships in the package, on this project's own labs."""

# ruff: noqa: F403
from pbsreset.testing.contract.test_auto import *
from pbsreset.testing.contract.test_baselines import *
from pbsreset.testing.contract.test_guards import *
from pbsreset.testing.contract.test_health import *
from pbsreset.testing.contract.test_interrupts import *
from pbsreset.testing.contract.test_seeing import *
from pbsreset.testing.contract.test_strategies import *
from pbsreset.testing.contract.test_users import *
