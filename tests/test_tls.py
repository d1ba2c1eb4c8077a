"""Clusters with TLS."""

import asyncio

import pytest
from distributed import Security
from distributed.comm import connect
from helpers import blobs, local_cluster, store

import dkcode


@pytest.mark.slow
def test_a_peer_that_vanishes_ends_no_other_connection(tmp_path):
    keys = Security.temporary()

    async def answers_beside_vanishing_peers(address):
        arguments = keys.get_connection_args("client")
        lasting, answers = await connect(address, **arguments), []
        for _ in range(10):
            passing = await connect(address, **arguments)
            await passing.write({"op": "identity"})
            passing.abort()  # so that the answer cannot be written
            await asyncio.sleep(0.02)
            await lasting.write({"op": "identity"})
            answers.append((await lasting.read())["type"])
        await lasting.close()
        return answers

    with local_cluster(1, is_default=True, security=keys, protocol="tls") as client:
        (worker,), path = client.nthreads(), store(tmp_path / "x.zarr", blobs())
        loss = dkcode.PCA(2).fit(path).loss_
        for kind, address in {"Scheduler": client.scheduler.address, "Worker": worker}.items():
            assert asyncio.run(answers_beside_vanishing_peers(address)) == [kind] * 10
        assert list(client.nthreads()) == [worker]
        assert dkcode.PCA(2).fit(path).loss_ == loss
