#include "tools/command.h"

int main(int argc, char** argv) { return aliquot::tools::Dispatch(argc, argv); }
