"""A Celery app whose broker and results are folders. It connects before its pool forks."""

import os
from pathlib import Path

from celery import Celery

from perdure import sync
from tests.application.blocking.shop import LARGE, Refund, approved, refund

for folder in ("queue", "results"):
    Path(folder).mkdir(exist_ok=True)

app = Celery(broker="filesystem://", backend=f"file://{Path('results').absolute()}")
app.conf.broker_transport_options = {
    "data_folder_in": "queue",
    "data_folder_out": "queue",
    "polling_interval": 0.05,
}

client = sync.connect()
client.facts()  # So that the store is open too.


@app.task(name="refund")
def refund_order(id):
    run = client.start(refund, Refund(cents=500, note=LARGE), id=id)
    return {"pid": os.getpid(), "receipt": approved(run).receipt}


@app.task(name="give_up", soft_time_limit=1)
def give_up(id):
    client.start(refund, Refund(cents=500), id=id).result()
