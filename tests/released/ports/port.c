/* Prism-Δ and CCS in C, as a child process for `steering verify --exec`.
 *
 *   cc -O3 -o port port.c -lm && steering verify --exec ./port
 *
 * A request's keys are unique and come in a fixed order, so a search for each key stands in for a JSON parser. */
#define _POSIX_C_SOURCE 200809L
#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Memory lives until the end of its request. */
typedef struct Block { struct Block *previous; double values[]; } Block;
static Block *blocks;

static double *zeros(long count) {
    Block *block = calloc(1, sizeof(Block) + count * sizeof(double));
    if (!block) abort();
    block->previous = blocks;
    return (blocks = block)->values;
}

typedef struct { long shape[4], rank, size; double *data; } Array;
static char *cursor;

static void seek(const char *key) {
    if (!(cursor = strstr(cursor, key))) abort();
    cursor += strlen(key);
}

static double number(const char *key) {
    seek(key);
    return strtod(cursor, &cursor);
}

static Array next_array(void) {
    Array array = {.size = 1};
    for (seek("\"shape\":"); *cursor++ != ']';) array.size *= array.shape[array.rank++] = strtol(cursor, &cursor, 10);
    seek("\"data\":");
    array.data = zeros(array.size);
    for (long i = 0; i < array.size; i++) array.data[i] = strtod(cursor + 1, &cursor);
    return array;
}

static void print_array(const char *before, Array array, const char *after) {
    printf("%s{\"shape\":[", before);
    for (long i = 0; i < array.rank; i++) printf("%s%ld", i ? "," : "", array.shape[i]);
    printf("],\"data\":[");
    for (long i = 0; i < array.size; i++) printf("%s%.17g", i ? "," : "", array.data[i]);
    printf("]}%s", after);
}

static double dot(const double *a, const double *b, long n) {
    double sums[4] = {0};
    for (long i = 0; i + 4 <= n; i += 4)
        for (int lane = 0; lane < 4; lane++) sums[lane] += a[i + lane] * b[i + lane];
    for (long i = n / 4 * 4; i < n; i++) sums[0] += a[i] * b[i];
    return sums[0] + sums[1] + sums[2] + sums[3];
}

static void add_outer(double *matrix, double scale, const double *a, const double *b, long d) {
    for (long i = 0; i < d; i++)
        for (long j = 0; j < d; j++) matrix[i * d + j] += scale * a[i] * b[j];
}

/* One-sided Jacobi. Given a matrix's columns as rows, leaves σ·u in each row, longest first, and returns the σ. */
static double *decompose(double *rows, long d) {
    double *sigma = zeros(d), negligible = 1e-28 * dot(rows, rows, d * d);
    for (int sweep = 0, turned = 1; turned && sweep < 60; sweep++) {
        turned = 0;
        for (long i = 0; i < d; i++) sigma[i] = dot(rows + i * d, rows + i * d, d);
        for (long i = 0; i < d; i++)
            for (long j = i + 1; j < d; j++) {
                double *a = rows + i * d, *b = rows + j * d, overlap = dot(a, b, d);
                if (fabs(overlap) <= 1e-11 * sqrt(fabs(sigma[i] * sigma[j])) + negligible) continue;
                double angle = atan2(2 * overlap, sigma[i] - sigma[j]) / 2, c = cos(angle), s = sin(angle);
                for (long n = 0; n < d; n++) {
                    double turned_a = c * a[n] + s * b[n];
                    b[n] = c * b[n] - s * a[n];
                    a[n] = turned_a;
                }
                sigma[i] = dot(a, a, d), sigma[j] = dot(b, b, d), turned = 1;
            }
    }
    for (long i = 0; i < d; i++) {
        long longest = i;
        for (long j = i; j < d; j++)
            if (sigma[j] > sigma[longest]) longest = j;
        for (long n = 0; n < d; n++) {
            double kept = rows[i * d + n];
            rows[i * d + n] = rows[longest * d + n], rows[longest * d + n] = kept;
        }
        double square = sigma[longest];
        sigma[longest] = sigma[i], sigma[i] = sqrt(square);
    }
    return sigma;
}

static Array projector_on(const double *rows, const double *sigma, long k, long d) {
    Array projector = {{d, d}, 2, d * d, zeros(d * d)};
    for (long i = 0; i < k; i++) add_outer(projector.data, 1 / (sigma[i] * sigma[i]), rows + i * d, rows + i * d, d);
    return projector;
}

static void prism_fit(void) {
    Array neutral = next_array(), positive = next_array(), negative = next_array();
    double gamma = number("\"gamma\":"), delta_min = number("\"delta_min\":");
    long n = neutral.shape[0], d = neutral.shape[1], k = 0;
    double *shift = zeros(n * d), *columns = zeros(d * d), total = 0, energy = 0;
    for (long i = 0; i < n * d; i++) shift[i] = positive.data[i] - negative.data[i];
    for (long i = 0; i < n; i++) add_outer(columns, 1.0 / n, shift + i * d, neutral.data + i * d, d);
    double *sigma = decompose(columns, d), size = sqrt(dot(shift, shift, n * d));
    for (long i = 0; i < d; i++) total += sigma[i];
    if (size / n >= delta_min && size > 16 * FLT_EPSILON * sqrt(dot(positive.data, positive.data, n * d)))
        while (k < d && energy < gamma * total && sigma[k] > d * FLT_EPSILON * sigma[0]) energy += sigma[k++];
    double excess = size / n - delta_min;
    print_array("{\"results\":{\"projector\":", projector_on(columns, sigma, k, d), "");
    printf(",\"weight\":%.17g}}", fmax(excess, 0) + log1p(exp(-fabs(excess))));
}

static void prism_edit(void) {
    Array x = next_array(), mask = next_array(), projector = next_array(), weight = next_array();
    long heads = x.shape[2], d = x.shape[3];
    double gain = number("\"gain\":"), *before = zeros(d);
    for (long token = 0; token < mask.size; token++)
        for (long head = 0; head < heads && mask.data[token]; head++) {
            double *row = x.data + (token * heads + head) * d;
            memcpy(before, row, d * sizeof(double));
            for (long i = 0; i < d; i++)
                row[i] += gain * weight.data[head] * dot(projector.data + (head * d + i) * d, before, d);
        }
    print_array("{\"results\":{\"x\":", x, "}}");
}

static void ccs_fit(void) {
    long count = 0;
    for (char *at = cursor; (at = strstr(at + 1, "\"shape\":"));) count++;
    Array classes[count];
    for (long c = 0; c < count; c++) classes[c] = next_array();
    long target = number("\"target\":"), k = number("\"k\":"), d = classes[0].shape[1];
    double r = number("\"r\":"), *centre = zeros(d), *delta = zeros(d), *contrast = zeros(d * d);
    for (long c = 0; c < count; c++)
        for (long i = 0; i < classes[c].size; i++) centre[i % d] += classes[c].data[i] / classes[c].shape[0] / count;
    for (long c = 0; c < count; c++)
        for (long n = classes[c].shape[0], i = 0; i < n; i++) {
            double *row = classes[c].data + i * d;
            for (long j = 0; j < d; j++) row[j] -= centre[j], delta[j] += c == target ? row[j] / n : 0;
            add_outer(contrast, (c == target ? 1 : -r / (count - 1)) / n, row, row, d);
        }
    /* Shifted to be positive definite, its singular vectors are its eigenvectors, in algebraic order. */
    double size = sqrt(dot(contrast, contrast, d * d));
    for (long i = 0; i < d; i++) contrast[i * d + i] += size ? 2 * size : 1;
    Array projector = projector_on(contrast, decompose(contrast, d), k, d), vector = {{d}, 1, d, zeros(d)};
    for (long i = 0; i < d; i++) vector.data[i] = dot(projector.data + i * d, delta, d);
    print_array("{\"results\":{\"vector\":", vector, "");
    print_array(",\"projector\":", projector, "}}");
}

static void ccs_add(void) {
    Array hidden = next_array(), vector = next_array();
    double alpha = number("\"alpha\":"), length = sqrt(dot(vector.data, vector.data, vector.size));
    if (!length) {
        printf("{\"error\":\"the vector is zero\"}");
        return;
    }
    for (double *row = hidden.data; row < hidden.data + hidden.size; row += vector.size) {
        double step = alpha * sqrt(dot(row, row, vector.size)) / length;
        for (long i = 0; i < vector.size; i++) row[i] += step * vector.data[i];
    }
    print_array("{\"results\":{\"hidden\":", hidden, "}}");
}

int main(void) {
    char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, stdin) > 0; puts(""), fflush(stdout)) {
        cursor = line;
        seek("\"function\":\"");
        if (!strncmp(cursor, "prism_fit", 9)) prism_fit();
        else if (!strncmp(cursor, "prism_edit", 10)) prism_edit();
        else if (!strncmp(cursor, "ccs_fit", 7)) ccs_fit();
        else if (!strncmp(cursor, "ccs_add", 7)) ccs_add();
        else printf("{\"protocol\":1,\"profile\":\"released\",\"precision\":\"float32\","
                    "\"functions\":[\"prism_fit\",\"prism_edit\",\"ccs_fit\",\"ccs_add\"]}");
        for (Block *block; (block = blocks); free(block)) blocks = block->previous;
    }
    free(line);
}
