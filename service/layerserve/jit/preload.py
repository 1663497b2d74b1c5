"""Importing this module initializes numba's compiler, so that the children of a fork server do not each repeat that."""

import numba

numba.njit(lambda x: x + 1)(0)
