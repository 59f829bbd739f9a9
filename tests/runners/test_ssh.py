import os
import subprocess

import paramiko
import pytest

from trainlaunch.cluster.ssh import JobSsh
from trainlaunch.model.plan import Ssh

pytestmark = pytest.mark.quick


def test_the_login_check_can_read_every_key(tmp_path, load):
    """A key's length varies with its value, and with it the file's padding."""
    for number in range(30):
        directory = tmp_path / str(number)
        directory.mkdir()
        ssh = JobSsh(Ssh(str(directory), 7722), load({}, {"PATH": os.environ["PATH"]}))
        subprocess.run(ssh.key_command().argv, check=True)
        public = ssh.public_key()
        private = paramiko.ECDSAKey.from_private_key_file(str(directory / "key"))
        assert public == f"ecdsa-sha2-nistp256 {private.get_base64()}"
