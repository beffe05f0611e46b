// Breaks every rule of check_compiled.cmake, to show that it can fail.

extern "C" __global__ void flawed(float* values, int index) {
  volatile float table[64];
  for (int i = 0; i <= index; ++i) table[i] = values[i];
  values[0] = fmaf(table[index / 2], values[1], values[2]);
  values[1] = values[3] + values[4];
}
