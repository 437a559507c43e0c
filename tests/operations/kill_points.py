"""SIGKILL a command at each of its writes in turn. Every attempt is a fork, so the imports are paid for once."""

import itertools
import os
import signal
import sys
import traceback

from distrec.core.s3 import RetryingS3FileSystem

_LOCAL_WRITE_EVENTS = {"os.rename", "os.remove", "os.rmdir"}
_S3_READ_METHODS = {"get_object", "head_object", "head_bucket", "list_objects_v2"}


def run_until_write(command, write_index):
    """Run `command()` in a fork, and SIGKILL it just before its write number `write_index`.

    A write is a rename or a deletion of a local file, or an S3 request that is not a read. Returns whether the command
    was killed, which it is not if it makes fewer writes.
    """
    if (pid := os.fork()) == 0:
        try:
            _install_kill_hooks(write_index)
            command()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert exit_code in (0, -signal.SIGKILL), f"the command failed with exit code {exit_code}"
    return exit_code != 0


def _install_kill_hooks(write_index):
    write_counter, send_request = itertools.count(), RetryingS3FileSystem._send_request

    def count_write():
        if next(write_counter) == write_index:
            os.kill(os.getpid(), signal.SIGKILL)

    def count_local_write(event, arguments):
        # The atomic writer also tries to remove the temporary file that it has just renamed.
        is_no_op = event == "os.remove" and os.path.isabs(arguments[0]) and not os.path.lexists(arguments[0])
        if event in _LOCAL_WRITE_EVENTS and not is_no_op:
            count_write()

    async def count_s3_write(filesystem, method, *args, **kwargs):
        if method not in _S3_READ_METHODS:
            count_write()
        return await send_request(filesystem, method, *args, **kwargs)

    sys.addaudithook(count_local_write)
    RetryingS3FileSystem._send_request = count_s3_write
