env:
  id: quiz.py:connect
  kwargs:
    url: http://127.0.0.1:8642
  count: 128  # requests in flight
workers:
  reset_timeout_s: 5
  step_timeout_s: 5
total_steps: 100_000
