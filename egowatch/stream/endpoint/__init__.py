"""Scores one event on request: `egowatch.Scorer`, and `POST /v1/score`.

`server` imports `scorer`, and with it torch, only when it is first needed.
"""
