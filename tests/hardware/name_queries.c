// Asks the driver for a kernel's name inside every launch callback. The shim does that only where CUPTI gives
// no name, which no job can bring about on hardware. CUDA_INJECTION64_PATH loads this.
#include <cupti.h>
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FIND(library, name) ((__typeof__(&(name)))dlsym(library, #name))

static __typeof__(&cuFuncGetName) function_name;
static __typeof__(&cuKernelGetName) kernel_name;
static atomic_long asked, wrong;

static void CUPTIAPI ask(void* user, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void* data) {
  (void)user, (void)domain, (void)id;
  const CUpti_CallbackData* call = data;
  if (call->callbackSite != CUPTI_API_ENTER) return;
  CUfunction handle = ((const cuLaunchKernel_params*)call->functionParams)->f;
  const char* name = NULL;
  if (function_name(&name, handle) != CUDA_SUCCESS) kernel_name(&name, (CUkernel)handle);
  ++asked;
  if (name == NULL || (call->symbolName != NULL && strcmp(name, call->symbolName) != 0)) ++wrong;
}

static void tell(void) { fprintf(stderr, "name queries: %ld asked, %ld wrong\n", (long)asked, (long)wrong); }

__attribute__((visibility("default"))) int InitializeInjection(void) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  void* cupti = dlopen("libcupti.so.13", RTLD_LAZY | RTLD_NOLOAD);
  if (cupti == NULL) cupti = dlopen("libcupti.so.12", RTLD_LAZY | RTLD_NOLOAD);
  if (driver == NULL || cupti == NULL) return 0;
  function_name = FIND(driver, cuFuncGetName);
  kernel_name = FIND(driver, cuKernelGetName);
  CUpti_SubscriberHandle subscriber = NULL;
  if (function_name == NULL || kernel_name == NULL) return 0;
  if (FIND(cupti, cuptiSubscribe)(&subscriber, ask, NULL) != CUPTI_SUCCESS) return 0;
  FIND(cupti, cuptiEnableCallback)
  (1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel);
  return atexit(tell) == 0;
}
