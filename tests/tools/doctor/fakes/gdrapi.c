void gdr_runtime_get_version(int* major, int* minor) {
  *major = 2;
  *minor = 99;
}
void gdr_open(void) {}
void gdr_pin_buffer(void) {}
