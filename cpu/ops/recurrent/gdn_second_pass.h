/* A recurrent layer's second pass, for work that must wait until all the jobs of a key head are
 * done: overwriting the convolution's state, which they all read, and the norm of a head whose
 * strips were in several jobs. */
#pragma once

#include "cpu/backend.h"

/* Writes the convolution's states for one key head and its value heads. */
void tw_gdn_save_windows(const tw_kernels *kernels, const tw_gdn_problem *problem,
                         const tw_sequence *sequence, int key_head);

/* Writes the convolution's states of the first `count` sequences, and normalises the outputs of the
 * first `norm_count`. */
void tw_gdn_second_pass(const tw_team *team, const tw_kernels *kernels,
                        const tw_gdn_problem *problem, const tw_sequence *sequences, int count,
                        int norm_count);
