#!/bin/sh
# Runs inside each image's %post. Usage: install.sh TORCH_INDEX [pip options]
# Torch's wheels bring their own CUDA or ROCm libraries, so the images differ only in that index.
set -eu
index=$1
shift
cd /opt/source
python3 -m venv /opt/venv
install="/opt/venv/bin/pip install --no-cache-dir --disable-pip-version-check"
# The pip 23 of Debian 12 and Python 3.11 rejects typing_extensions on torch's index, for its underscore.
$install "$@" --upgrade pip

# Alone and unconstrained: torch's index need not have the pinned versions of what torch depends on.
torch=$(grep '^torch==' constraints.txt)
if [ "$index" = default ]; then
    $install "$@" "$torch"
else
    $install "$@" --index-url "$index" "$torch"
fi
# Not isolated, because older pips do not pass options such as --cert on to the build.
$install "$@" --upgrade setuptools
$install "$@" --no-build-isolation --constraint constraints.txt '.[tensorboard]'
if grep -q '^[[:space:]]*[^#[:space:]]' requirements.txt; then
    $install "$@" --constraint constraints.txt --requirement requirements.txt
fi

cd /
rm -rf /opt/source
mkdir -p /mnt/run/results /mnt/input
/opt/venv/bin/revpipe --version
