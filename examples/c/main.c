/* Runs two exported models, one on each image and one on the batch. export.py makes them. */
#include <stdio.h>
#include <stdlib.h>

#include "backbone.h"
#include "head.h"

enum { IMAGES = 3, CLASSES = 10 };

static float image[BACKBONE_IN_INPUT_ELEMENTS];
static float found[IMAGES][BACKBONE_OUT_ELEMENTS];
static float scores[IMAGES][CLASSES];
static char workspace[BACKBONE_WORKSPACE_BYTES];

int main(void) {
    for (int n = 0; n < IMAGES; n++) {
        for (int at = 0; at < BACKBONE_IN_INPUT_ELEMENTS; at++)
            image[at] = (n * BACKBONE_IN_INPUT_ELEMENTS + at) % 251 / 25.0f;
        int status = backbone_run(image, found[n], workspace);
        if (status != BACKBONE_OK) {
            fprintf(stderr, "%s\n", backbone_error(status));
            return EXIT_FAILURE;
        }
    }

    /* This model's batch may vary. With no workspace, it allocates one for the run. */
    int status = head_run(IMAGES, found[0], scores[0], NULL);
    if (status != HEAD_OK) {
        fprintf(stderr, "%s\n", head_error(status));
        return EXIT_FAILURE;
    }

    for (int n = 0; n < IMAGES; n++) {
        int best = 0;
        for (int at = 1; at < CLASSES; at++)
            if (scores[n][at] > scores[n][best])
                best = at;
        printf("image %d: class %d, probability %.3f\n", n, best, scores[n][best]);
    }
    return EXIT_SUCCESS;
}
