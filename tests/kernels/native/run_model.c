/* Runs a model on ortgrad's kernels with no Python in the process.
 *
 *   run_model LIBONNXRUNTIME LIBORTGRAD MODEL
 *
 * The model has no inputs and one float32 output, "y", whose bytes go to standard output.
 * With ORT's headers, a real program would write api->CreateEnv(...) and so on. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

/* Places in ORT's table of functions. */
enum {
  GET_ERROR_MESSAGE = 2,
  CREATE_ENV = 3,
  CREATE_SESSION = 7,
  RUN = 9,
  CREATE_SESSION_OPTIONS = 10,
  GET_TENSOR_MUTABLE_DATA = 51,
  GET_TENSOR_SHAPE_ELEMENT_COUNT = 64,
  GET_TENSOR_TYPE_AND_SHAPE = 65,
  RELEASE_ENV = 92,
  RELEASE_SESSION = 95,
  RELEASE_VALUE = 96,
  RELEASE_TENSOR_TYPE_AND_SHAPE_INFO = 99,
  RELEASE_SESSION_OPTIONS = 100,
  REGISTER_CUSTOM_OPS_LIBRARY_V2 = 228,
};
enum { API_VERSION = 24, LOG_FATAL = 4 };

typedef void* Handle;
typedef struct {
  void* const* (*get_api)(uint32_t);
} ApiBase;

static void* const* api;

#define CALL(slot, ...) ((Handle (*)(__VA_ARGS__))api[slot])

static void check(Handle status) {
  if (!status) return;
  fprintf(stderr, "%s\n", (const char*)CALL(GET_ERROR_MESSAGE, Handle)(status));
  exit(1);
}

static void release(int slot, Handle handle) { ((void (*)(Handle))api[slot])(handle); }

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  void* ort = dlopen(argv[1], RTLD_NOW);
  if (!ort) {
    fprintf(stderr, "%s\n", dlerror());
    return 2;
  }
  api = ((const ApiBase* (*)(void))dlsym(ort, "OrtGetApiBase"))()->get_api(API_VERSION);

  Handle env, options, session, y = NULL, shape, data;
  check(CALL(CREATE_ENV, int, const char*, Handle*)(LOG_FATAL, "run_model", &env));
  check(CALL(CREATE_SESSION_OPTIONS, Handle*)(&options));
  check(CALL(REGISTER_CUSTOM_OPS_LIBRARY_V2, Handle, const char*)(options, argv[2]));
  check(
      CALL(CREATE_SESSION, Handle, const char*, Handle, Handle*)(env, argv[3], options, &session));
  release(RELEASE_SESSION_OPTIONS, options); /* The session must not depend on them. */

  const char* name = "y";
  size_t count;
  check(CALL(RUN, Handle, Handle, Handle, Handle, size_t, const char**, size_t, Handle*)(
      session, NULL, NULL, NULL, 0, &name, 1, &y));
  check(CALL(GET_TENSOR_TYPE_AND_SHAPE, Handle, Handle*)(y, &shape));
  check(CALL(GET_TENSOR_SHAPE_ELEMENT_COUNT, Handle, size_t*)(shape, &count));
  check(CALL(GET_TENSOR_MUTABLE_DATA, Handle, Handle*)(y, &data));
  const size_t written = fwrite(data, sizeof(float), count, stdout);

  release(RELEASE_TENSOR_TYPE_AND_SHAPE_INFO, shape);
  release(RELEASE_VALUE, y);
  release(RELEASE_SESSION, session);
  release(RELEASE_ENV, env);
  return written == count ? 0 : 1;
}
