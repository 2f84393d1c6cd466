"""The command line. It imports torch only once the arguments are known to be good."""
