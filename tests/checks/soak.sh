# Runs the soak test: fifteen minutes of churn by default.
build dev ON
THINWIRE_SOAK_SECONDS=${THINWIRE_SOAK_SECONDS:-900} "$python" -m pytest -s tests/python/test_soak.py
