env:
  id: market.py:Market
  kwargs:
    dsn: ${env:PRICES_DSN}  # stored unexpanded, so a password stays out of the run's files
  count: 8  # one connection each
workers:
  # A query takes under a millisecond, so one that takes this long is blocked.
  reset_timeout_s: 10
  step_timeout_s: 10
total_steps: 30_000
