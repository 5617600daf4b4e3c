/* Runs probes on aarch64 for a test in another process, over standard input and output. It needs no
 * C library: the test answers its calls to libm. */
#include <stddef.h>
#include <stdint.h>

enum { READ = 63, WRITE = 64, EXIT = 93, MMAP = 222 };

void run_probe(int number, int64_t n, const void *const *in, void *result);

static long call(long number, long a, long b, long c, long d) {
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b;
    register long x2 __asm__("x2") = c, x3 __asm__("x3") = d;
    register long x4 __asm__("x4") = -1, x5 __asm__("x5") = 0;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5)
                     : "memory");
    return x0;
}

static void transfer(long direction, const void *data, long bytes) {
    for (long done = 0, moved; done < bytes; done += moved) {
        moved = call(direction, direction == WRITE, (long)data + done, bytes - done, 0);
        if (moved <= 0) call(EXIT, 0, 0, 0, 0);
    }
}

void *mmap(void *address, size_t bytes, int protection, int flags, int file, long offset) {
    return (void *)call(MMAP, (long)address, bytes, protection, flags);
}

#define FROM_THE_TEST(name)                                                         \
    double name(double a, double b, double c) {                                     \
        struct { char text[8]; double operands[3]; } question = {#name, {a, b, c}}; \
        transfer(WRITE, &question, sizeof question);                                \
        transfer(READ, &a, sizeof a);                                               \
        return a;                                                                   \
    }

FROM_THE_TEST(erf) FROM_THE_TEST(pow) FROM_THE_TEST(fmod)
FROM_THE_TEST(sin) FROM_THE_TEST(cos)

float fmodf(float a, float b) { return fmod(a, b, 0); }

void _start(void) {
    static int64_t operands[3][1 << 20], result[1 << 20];
    static const void *const in[] = {operands[0], operands[1], operands[2]};
    static const char no_more_questions[8];
    transfer(WRITE, "!", 1); /* running: the program's file may now be deleted */
    for (;;) {
        struct { int64_t number, count, result_bytes, operand_bytes[3]; } request;
        transfer(READ, &request, sizeof request);
        for (int k = 0; k < 3; k++) transfer(READ, operands[k], request.operand_bytes[k]);
        for (int64_t k = 0; k < request.count; k++) result[k] = 0;
        run_probe(request.number, request.count, in, result);
        transfer(WRITE, no_more_questions, sizeof no_more_questions);
        transfer(WRITE, result, request.result_bytes);
    }
}
