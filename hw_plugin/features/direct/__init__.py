"""The direct path: an encoder's requests go from the client straight to the replayed graph.

An encoder has no KV cache and one step for each request, so it needs no scheduler. The client
(client.py) batches requests itself and sends each batch over a socket of its own. The engine's idle
main thread answers (engine.py), and runs the model with no state for each request (batch.py).

Whatever the engine declines, because it is paused or because the batch failed, is sent again in the
usual way. So a pause, and the search for the request at fault, work as they do for any model.
"""
