// Loads the package fastmon_estimate into each Python of the job, just before it runs its program.
//
// A sitecustomize would hide the user's own, and is lost to `python -I` and to a launch script that sets
// PYTHONPATH. torchrun would then contact the real job's rendezvous.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef int AuditHook(const char* event, void* arguments, void* data);

static const char kLoadPackage[] =
    "exec('''\n"
    "import importlib.machinery, importlib.util, os, sys\n"
    "folder = os.environ['FASTMON_ESTIMATE_PYTHON']\n"
    "spec = importlib.machinery.PathFinder.find_spec('fastmon_estimate', [folder])\n"
    "package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)\n"
    "spec.loader.exec_module(package)\n"
    "package.install()\n"
    "''', {})";

static int on_event(const char* event, void* arguments, void* data) {
  (void)arguments;
  (void)data;
  static const char kRun[] = "cpython.run_";
  static bool loaded = false;
  if (loaded || strncmp(event, kRun, sizeof kRun - 1) != 0) return 0;
  loaded = true;
  int (*run)(const char*, void*) = dlsym(RTLD_DEFAULT, "PyRun_SimpleStringFlags");
  // Python has printed why. The script must not go on without its simulated peers.
  if (run(kLoadPackage, NULL) != 0) _exit(1);
  return 0;
}

// A shell script round the job may lose its exit code, as to `| tee`.
static void note_exit(int status, void* data) {
  (void)data;
  const char* path = getenv("FASTMON_ESTIMATE_JOURNAL");
  FILE* journal = status != 0 && path != NULL ? fopen(path, "ae") : NULL;
  if (journal == NULL) return;
  fprintf(journal, "%d failed %d\n", getpid(), status);
  fclose(journal);
}

__attribute__((constructor)) static void on_load(void) {
  on_exit(note_exit, NULL);
  int (*add_hook)(AuditHook*, void*) = dlsym(RTLD_DEFAULT, "PySys_AddAuditHook");
  if (add_hook != NULL && getenv("FASTMON_ESTIMATE_PYTHON") != NULL) add_hook(on_event, NULL);
}
