"""Goes once `_trainers/joined/run.py` imports this from `_link`."""

from trainwire._link.tls import check_tls as check_tls
