"""A private Slurm of two nodes on loopback, with its own key, ports and configuration."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

CONFIGURATION = """
ClusterName=revpipe
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
JobCompType=jobcomp/filetxt
JobCompLoc={folder}/jobs.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
MinJobAge=3600
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
GresTypes=gpu
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=4 RealMemory=64000 Gres=gpu:2
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=4 RealMemory=64000 Gres=gpu:2
PartitionName=main Nodes=n1,n2 Default=YES State=UP
PartitionName=gpu-nodes Nodes=n1,n2 State=UP
PartitionName=urgent Nodes=n1,n2 PriorityTier=9 State=UP
"""


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


def wait_until(condition, what, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return found


def free_ports(count):
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports


@contextmanager
def private_slurm():
    folder = Path(tempfile.mkdtemp(prefix="slurm-"))  # short, since it holds sockets
    folder.chmod(0o755)
    (folder / "munge.key").write_bytes(secrets.token_bytes(128))
    (folder / "munge.key").chmod(0o600)
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(CONFIGURATION.format(host=host, folder=folder, ports=free_ports(3)))
    # GPUs that can be asked for but not used.
    for index in range(2):
        os.mknod(folder / f"gpu{index}", 0o20666, os.makedev(1, 3))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
    files = {
        "socket": "munge.socket",
        "key-file": "munge.key",
        "pid-file": "munge.pid",
        "seed-file": "munge.seed",
    }
    munged = [
        "munged",
        "--foreground",
        "--force",
        *(f"--{flag}={folder / name}" for flag, name in files.items()),
    ]

    daemons = []
    with pytest.MonkeyPatch.context() as patch, (folder / "daemons.log").open("w") as log:
        for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH", "SRUN"))]:
            patch.delenv(name)
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        try:
            for command in (
                munged,
                ["slurmctld", "-D"],
                ["slurmd", "-D", "-N", "n1"],
                ["slurmd", "-D", "-N", "n2"],
            ):
                daemons.append(subprocess.Popen(command, stdout=log, stderr=log, cwd=folder))
                wait_until((folder / "munge.socket").exists, "munged")
            wait_until(
                lambda: ask("sinfo", "-h", "-p", "main", "-o", "%t %D").strip() == "idle 2",
                "two idle nodes",
                60,
            )
            yield folder
            ask("scancel", "--user=root")
            wait_until(lambda: not ask("squeue", "-h"), "the last jobs to end")
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                try:
                    daemon.wait(20)
                except subprocess.TimeoutExpired:
                    daemon.kill()
            print((folder / "daemons.log").read_text()[-1500:])
            shutil.rmtree(folder, ignore_errors=True)
