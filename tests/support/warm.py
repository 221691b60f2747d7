"""Imports what protection loads only at a first resume, so that each fork need not."""

import surefoot.catalog.scan
import surefoot.protection.sets.verify  # noqa: F401
