"""What the command may ask of a running system: its servers (survey.py) and its processes (roll_call.py).

`_cli` asks, `_redis` carries the questions, and no cached call comes this way.
"""
