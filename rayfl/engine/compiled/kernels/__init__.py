"""The kernels, and how they become machine code. They are general in their shapes, and know no model."""
