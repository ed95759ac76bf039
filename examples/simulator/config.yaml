env:
  id: rover.py:Rover
  kwargs:
    base_port: 21000  # below the ephemeral range, where an outgoing connection could take a server's port
    timeout_s: 10  # for one reply
  count: 8  # one server and one port each
total_steps: 30_000
