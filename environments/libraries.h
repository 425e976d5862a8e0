#pragma once

#include <string>

#include "base/variables.h"
#include "environments/layout.h"

namespace cgx::environments {

// Those variables as NCCL sees them: it also reads them from the user's file and from the site's.
Variables nccl_variables(const Variables& variables, std::initializer_list<std::string_view> names);

// Where NCCL's settings let it use NVLink.
struct NcclPaths {
  bool within_hosts = false;
  bool between_hosts = false;
};
NcclPaths nccl_paths(const Variables& variables);

// For the summary, if a setting makes NCCL give a communicator more than `most` channels. Otherwise empty.
std::string remark_on_channels(const Variables& variables, std::int64_t most);

// For a job whose groups run at once, on streams of their own. NCCL rules out a deadlock between them only if
// it is told to keep the host's order of launches. This tells it so, unless the user or the site has decided.
// NCCL reads the setting once, at the process's first collective.
void order_nccl_launches();

// What Gloo and NCCL must be told about a job, by variables. A setting of the user's or the site's is kept.
struct LibrarySettings {
  Variables::Map variables;
  std::string remarks;  // lines for the summary, each after a line end
};

// `interface` leads to the other processes, and is empty if that is not known.
LibrarySettings library_settings(const Variables& variables, const JobLayout& layout,
                                 const std::string& interface);

// Whether NCCL takes several MIG instances of one GPU in a job. `version` is as in {2, 28, 9}, and empty
// without NCCL.
bool nccl_takes_mig(const Variables& variables, const std::vector<std::int64_t>& version);

}  // namespace cgx::environments
