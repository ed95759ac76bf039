"""Create the table `prices` in the database at PRICES_DSN, and fill it with synthetic prices.

python examples/trading/fill.py

Each daily move tends to repeat the one before. Following the trend earns about 20% in 32 days; guessing earns nothing.
"""

import math
import os
import random
from collections.abc import Iterator

import psycopg


def prices(days: int = 5000) -> Iterator[float]:
    noise, price, move = random.Random(0), 100.0, 0.0
    for _ in range(days):
        move = 0.8 * move + noise.gauss(0, 0.006)
        price *= math.exp(move)
        yield price


def main() -> None:
    with psycopg.connect(os.environ["PRICES_DSN"]) as connection:
        # If there is such a table already, this fails and leaves it alone.
        connection.execute("CREATE TABLE prices (day integer PRIMARY KEY, price double precision NOT NULL)")
        with connection.cursor().copy("COPY prices FROM STDIN") as copy:
            for row in enumerate(prices()):
                copy.write_row(row)


if __name__ == "__main__":
    main()
