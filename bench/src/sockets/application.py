"""A small web application: each page counts a visit in Redis, and lists ten rows from PostgreSQL as JSON."""

import json
import os
import random
from collections.abc import Callable

import psycopg2
import redis

cache = redis.Redis.from_url(os.environ["REDIS_URL"])
database = psycopg2.connect("")
database.autocommit = True


def serve(_environ: dict[str, object], start_response: Callable[..., object]) -> list[bytes]:
    first = random.randrange(1, 99_000)
    with database.cursor() as cursor:
        cursor.execute("SELECT aid, abalance FROM pgbench_accounts WHERE aid >= %s ORDER BY aid LIMIT 10", (first,))
        accounts = [{"account": account, "balance": balance} for account, balance in cursor]
    body = json.dumps({"visit": cache.incr("visits"), "accounts": accounts}).encode()
    start_response("200 OK", [("Content-Type", "application/json"), ("Content-Length", str(len(body)))])
    return [body]
