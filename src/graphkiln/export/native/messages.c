/* Each thread's last error. A key needs nothing of the dynamic loader, unlike _Thread_local. */
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "host.h"

enum { ROOM = 2048 };

static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_key_t key;
static int has_key;

static void make_key(void) { has_key = !pthread_key_create(&key, free); }

static char *message(void) {
    pthread_once(&once, make_key);
    if (!has_key) return NULL;
    char *text = pthread_getspecific(key);
    if (!text && (text = calloc(ROOM, 1)) && pthread_setspecific(key, text)) {
        free(text);
        return NULL;
    }
    return text;
}

void host_begin(void) {
    char *text = message();
    if (text) *text = 0;
}

void host_say(const char *format, ...) {
    char *text = message();
    if (!text) return;
    va_list values;
    va_start(values, format);
    size_t used = strlen(text);
    vsnprintf(text + used, ROOM - used, format, values);
    va_end(values);
}

const char *kiln_MODEL_last_error(void) {
    const char *text = message();
    return text ? text : "there is no memory left for a message.";
}
