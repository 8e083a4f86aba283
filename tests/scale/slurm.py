"""A Slurm cluster of several nodes on this machine, in namespaces of its own that have only loopback."""

import contextlib
import os
import socket
import subprocess
import sys

from support.shim_runs import environment, wait_until

NODES = ["n08", "n09", "n10"]
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdLogFile={folder}/slurmd-%n.log
SlurmdParameters=config_overrides
MessageTimeout=60
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
NodeName=n[08-10] NodeHostname={host} NodeAddr=127.0.0.1 Port=[17001-17003] CPUs=4
PartitionName=all Nodes=ALL Default=YES OverSubscribe=FORCE
"""
# getaddrinfo() gives Slurm no address unless loopback has one beside 127.0.0.1.
LOOPBACK_UP = """
import fcntl, socket, struct
SIOCSIFFLAGS, SIOCSIFADDR, UP = 0x8914, 0x8916, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", UP))
address = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton("127.0.0.2"))
fcntl.ioctl(socket.socket(), SIOCSIFADDR, address)
"""
START = """
"$0" -c "$1"
mkdir state && mungekey --create --keyfile munge.key
munged --force --socket munge.socket --key-file munge.key --pid-file munge.pid --log-file munge.log \
  --seed-file munge.seed
slurmctld
for node in $2; do slurmd -N "$node"; done
echo started
read -r _
"""


class Cluster:
    def __init__(self, holder, variables):
        self.enter = ["nsenter", f"--net=/proc/{holder}/ns/net"]
        self.variables = variables

    def run(self, *command, folder=None):
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 200}
        return subprocess.run([*self.enter, *command], cwd=folder, env=self.variables, **options)


def may_run():
    probe = subprocess.run(
        ["unshare", "--net", "--pid", "--fork", "--mount-proc", "true"], capture_output=True
    )
    return os.geteuid() == 0 and probe.returncode == 0


@contextlib.contextmanager
def cluster(folder):
    (folder / "slurm.conf").write_text(
        CONFIGURATION.format(folder=folder, host=socket.gethostname().split(".")[0])
    )
    variables = environment(
        shim=False, SLURM_CONF=folder / "slurm.conf", PATH=os.environ["PATH"] + ":/usr/sbin"
    )
    # The servers end with the first process of their namespace, which ends when its input is closed.
    unshare = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc"]
    command = [*unshare, "sh", "-ec", START, sys.executable, LOOPBACK_UP, " ".join(NODES)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=variables, **pipes) as holder:
        assert holder.stdout.readline() == "started\n"
        started = Cluster(holder.pid, variables)
        idle = ["sinfo", "--noheader", "--Node", "--format=%t"]
        wait_until(lambda: started.run(*idle).stdout.split() == ["idle"] * len(NODES), period_s=0.2)
        yield started
