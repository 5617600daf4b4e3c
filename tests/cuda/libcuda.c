/* Stands where the driver's library would. cuda-bindings asks it for each function by name, and
 * gets one that driver.py has written in Python. */

#include <stdint.h>
#include <string.h>

int PyGILState_Ensure(void);
void PyGILState_Release(int);
void *PyImport_ImportModule(const char *);
void *PyObject_CallMethod(void *, const char *, const char *, ...);
void *PyLong_AsVoidPtr(void *);
void PyErr_Print(void);

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags,
                        int *status) {
    if (status) *status = 0;
    if (!strcmp(name, "cuGetProcAddress")) {
        *function = cuGetProcAddress_v2;
        return 0;
    }
    int state = PyGILState_Ensure();
    void *module = PyImport_ImportModule("tests.cuda.driver");
    void *address = module ? PyObject_CallMethod(module, "address_of", "s", name) : 0;
    if (!address) PyErr_Print();
    *function = address ? PyLong_AsVoidPtr(address) : 0;
    PyGILState_Release(state);
    if (status) *status = !*function;
    return 0;
}
