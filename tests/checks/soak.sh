# Fifteen minutes of churn.
build dev ON
THINWIRE_SOAK_SECONDS=${THINWIRE_SOAK_SECONDS:-900} "$python" -m pytest -s tests/python/test_soak.py
