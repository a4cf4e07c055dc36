"""Which KV pages are free, which are worth keeping, and where. Integers and bytes only.

Start with `prefix_cache.py`. The words that the files share:

    page        the keys and values of 16 tokens, in one group of layers
    node        a full-attention page in the prefix tree, with its tokens
    partition   one tree: the pages of one salt, API key and adapter
    row         the sliding-window layers' pages for one node's tokens
    snapshot    the recurrent layers' state at one position
    attachment  a row or a snapshot
    checkpoint  a position whose rows and snapshot are kept, so that a request can resume there
    pin         a hold on a finished request's pages, which a client's hint asked for
    tier        a store behind the device: host memory, a folder or Redis
    record      a page as a tier stores it, under a key
"""
