"""All that cached functions use of this folder: the `Databases` of `_functions/ports.py`."""

from asyncguard._sql import arguments, drivers


class SqlDatabases:
    joiners = arguments.JOINERS
    join_transactions = staticmethod(arguments.join_transactions)
    join_before_a_hit = staticmethod(arguments.join_before_a_hit)
    is_driver = staticmethod(drivers.is_connection)
    ask_before_call = staticmethod(drivers.ask_before_call)
    ask_before_blocking_call = staticmethod(drivers.ask_before_blocking_call)
    ask_after_load = staticmethod(drivers.ask_after_load)
    ask_after_blocking_load = staticmethod(drivers.ask_after_blocking_load)
