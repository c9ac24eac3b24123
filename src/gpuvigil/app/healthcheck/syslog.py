"""Sends the health check's messages to syslog, because slurmd keeps little of its output."""

import logging
import os
import sys
from logging.handlers import SysLogHandler

from gpuvigil.formats.text import printable


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def log_to_syslog(and_stdout: bool) -> None:
    """Set up logging. Only warnings go to syslog, because a check may run every few seconds."""
    socket = os.environ.get("GPUVIGIL_HEALTHCHECK_SYSLOG") or "/dev/log"
    syslog = SysLogHandler(socket, SysLogHandler.LOG_DAEMON)
    syslog.ident = "gpuvigil-healthcheck: "
    syslog.setLevel(logging.WARNING)
    handlers = [syslog, logging.StreamHandler(sys.stdout)] if and_stdout else [syslog]
    for handler in handlers:
        handler.setFormatter(_Printable())
    # A host need not have a syslog.
    logging.raiseExceptions = False
    logging.basicConfig(level=logging.INFO, handlers=handlers)
    # The agent logs changes. In a new process everything is a change, so turn that log off.
    logging.getLogger("gpuvigil.node.agent.change_log").disabled = True
