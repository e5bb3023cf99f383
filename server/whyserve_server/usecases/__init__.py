"""The operations that callers can request. They take and return typed values, and know no transport."""
