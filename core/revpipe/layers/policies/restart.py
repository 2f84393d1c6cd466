"""As `reverse`, but a stage in which the streams begin gets no output back. It runs forward again for it."""

from revpipe.layers.policies.reverse import Reverse


class Restart(Reverse):
    recomputes = True
