from functools import partial

from temporalio.worker import Replayer

# Without debug_mode, the SDK takes a long collection in the tests' process for a deadlock.
patient_replayer = partial(Replayer, debug_mode=True)
