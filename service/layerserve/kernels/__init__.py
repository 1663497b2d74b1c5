"""The compiled kernels. They check no bounds, because the engine has validated every shape that it passes.

All kernels follow these conventions:

- The first parameter, `task_index`, selects an independent part of the work. The second, `scratch`, points to the
  private memory of the calling thread.
- Offsets and strides count items, not bytes.
- A parameter named `*_offsets` is a table with the offset of each row, tap or item from a base pointer, so that the
  kernel can read any strided view in place.
"""
