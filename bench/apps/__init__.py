"""One package per kind of work, with a module per framework. All answer JSON on POST /.

hotdesk and Ray run the same `serve.py`; uvicorn and granian run `asgi.py`. Where there is a
`serve.yaml`, hotdesk runs that instead.
"""
